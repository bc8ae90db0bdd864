"""The subcommands, which the command line and the REPL share."""

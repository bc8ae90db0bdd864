"""The command line and the REPL, which are thin layers over `Spec`."""

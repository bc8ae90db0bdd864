"""The statements that give results: queries, closed forms, proofs and fits."""

"""A decision procedure for sign conditions on polynomials in bounded parameters."""

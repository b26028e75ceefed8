"""Equilibrium micelles of identical chains, by direct counting or by free energies."""

"""Bulk micellar solutions from the free energies of single aggregates."""

"""Forces, integrators and the simulation that runs them."""

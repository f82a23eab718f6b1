"""One patient's anatomy, and the bundle that holds it."""

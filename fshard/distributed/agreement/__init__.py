"""How ranks compare what they are about to do, and learn of each other's failures."""

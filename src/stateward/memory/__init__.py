"""Facts, their sources, and the gate that releases a fact only while its source stands."""

"""Work on a whole store, across its layers: verifying, collecting, erasing and sealing."""

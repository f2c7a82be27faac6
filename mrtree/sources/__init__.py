"""From a manifest to the arguments of a mapper: listing, splitting, reading and fingerprinting."""

"""From members and inputs to pools and decisions, whichever engine searches."""

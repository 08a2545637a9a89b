"""Plain records, signatures and errors, which every other folder builds on."""

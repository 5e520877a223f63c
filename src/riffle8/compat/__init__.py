"""The private interfaces of other libraries. `tests/compat` holds what we assume of each."""

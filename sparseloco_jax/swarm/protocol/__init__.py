"""What peers sign and how they decide. Pure functions: no store, disk or clock."""

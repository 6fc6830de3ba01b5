"""One-way migrations of what earlier releases stored. Only the code that opens things uses them."""

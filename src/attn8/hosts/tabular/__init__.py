"""TabPFN and TabICL."""

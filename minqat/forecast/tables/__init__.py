"""From a file or a data frame to regular series of numbers and labels."""

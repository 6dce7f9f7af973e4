"""A card emulated on the CPU. It shares no arithmetic with the layout code that it checks."""

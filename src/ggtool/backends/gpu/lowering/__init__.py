"""From ops to launches. Each kernel's argument structure is declared beside the code that fills it."""

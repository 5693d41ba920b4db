"""Looking at runs: --explain, figures, tables and confidence intervals."""

# Made when first used, since a package for another architecture is built without running its program.
eval "$(laggard completions bash)"

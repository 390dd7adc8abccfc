"""The update as sympy expressions (`spec`), and as functions printed from them (`lower`)."""

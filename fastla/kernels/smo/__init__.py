"""Working-set SMO for the one quadratic programme behind every SVM:

    minimise  b'Kb / 2 - t'b + epsilon |b|_1   subject to  lower <= b <= upper,  sum(b) as at the start.

With the residual r = t - Kb, raising b[i] gains ``rise[i] = r[i] -+ epsilon`` and lowering it costs
``fall[i] = r[i] -+ epsilon``, by the sign that b[i] would have. The KKT violation, or *gap*, is the largest rise
minus the smallest fall among the moves that the bounds allow.

Each round picks a small working set (`select`), solves the problem on its dense block (`block`), and brings the
residuals of the active rows up to date (`residuals`). `solver` runs the rounds.
"""

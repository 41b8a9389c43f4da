"""Speed and memory, measured beside the peers. See docs/performance.md.

harness    timing, isolation and the table that is printed
workloads  the models and rows that are timed
peers      the other libraries, each used its quickest way; `*_peer*` run as programs
exact, families, fitting, circuits   the suites
"""

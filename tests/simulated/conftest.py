import sys

# The simulator's threads wait for each other by polling, so they must hand over quickly.
sys.setswitchinterval(1e-5)

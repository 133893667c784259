from walk_checks import RUNGS, check_rungs


def test_every_schedule_takes_the_same_walks():
    names = ["while_loop", "fold", "refill_global", "persistent"]
    check_rungs(names, walks=133, epsilon=0.2, cap=3, seed_a=2**32 - 1)


def test_a_single_walk():
    check_rungs(RUNGS, walks=1, epsilon=0.01, cap=4)

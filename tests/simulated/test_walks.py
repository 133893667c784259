from walk_checks import KERNEL_VARIANTS, check_variants


def test_every_schedule_takes_the_same_walks():
    names = ["while_loop", "fold", "refill_global", "persistent"]
    check_variants(names, walks=133, epsilon=0.2, cap=3, seed_a=2**32 - 1)


def test_a_single_walk():
    check_variants(KERNEL_VARIANTS, walks=1, epsilon=0.01, cap=4)

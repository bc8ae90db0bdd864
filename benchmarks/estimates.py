"""`estimate` on models that exact inference refuses, with illustrative data."""

from case import Job, make_case


def make_dense_network_job(size: int) -> Job:
    """Return a posterior in a network whose treewidth is one less than `size`."""
    return Job(f"""
        var A[i in 1..{size}] ~ bernoulli(0.3)
        var B[i in 1..{size}, j in 1..{size}] ~ bernoulli(if A[i] = A[j] then 0.505 else 0.5)
        estimate q = P(A[1] | all(B[i, j] for i in 1..{size}, j in 1..{size}))
    """)


def make_mixture_job(item_count: int) -> Job:
    """Return the probability that two of `item_count` items share a cluster. Their one feature alternates."""
    return Job(f"""
        set items = 1..{item_count}
        var cluster_of[i in items] ~ crp(1)
        var bias[c in items] ~ beta(1, 1)
        var feature[i in items] ~ bernoulli(bias[cluster_of[i]])
        estimate q = P(cluster_of[1] = cluster_of[3] | all(feature[i] = i % 2 for i in items))
    """)


def make_normal_mixture_job(item_count: int) -> Job:
    """Return the same probability for measurements in three overlapping groups, where the chains mix slowly."""
    return Job(f"""
        set items = 1..{item_count}
        var cluster_of[i in items] ~ crp(1)
        var center[c in items] ~ normal(0, 5)
        var size_of[i in items] ~ normal(center[cluster_of[i]], 1)
        let measured[i in items] = 3 * (i % 3) + (37 * i % 100 - 50) / 30
        estimate q = P(cluster_of[1] = cluster_of[4] | all(size_of[i] = measured[i] for i in items))
    """)


CASES = [
    make_case("dense network", make_dense_network_job, 30, 50),
    make_case("crp mixture", make_mixture_job, 8, 100),
    make_case("crp of normals", make_normal_mixture_job, 8, 100),
]

from turnbuckle.policy import Policy, RunnerCapabilityMatrix


def without_network(runner_id):
    matrix = Policy().matrix(runner_id).to_dict()
    for entry in matrix["capabilities"]:
        if entry["name"] == "network.access":
            entry["support"] = "unsupported"
    return Policy(matrices=[RunnerCapabilityMatrix.from_dict(matrix)])

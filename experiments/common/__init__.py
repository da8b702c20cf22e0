"""What the experiments share: data, features, workloads and the command line."""

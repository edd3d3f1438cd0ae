self-hosted-runner:
  labels: [connectx]

apiVersion: v2
name: laggard
description: Finds the host that slows a distributed training job
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [gpu, straggler, monitoring, nccl]

apiVersion: v2
name: transom
description: An inference server for hybrid sliding-window models
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"

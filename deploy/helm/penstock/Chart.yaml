apiVersion: v2
name: penstock
description: A text-generation server for decoder and encoder-decoder models
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"

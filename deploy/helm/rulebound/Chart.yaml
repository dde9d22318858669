apiVersion: v2
name: rulebound
description: Rulebound's compiler and runner, with their metadata in PostgreSQL
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"

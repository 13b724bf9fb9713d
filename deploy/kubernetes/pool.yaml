# A pool that runs Paceline's workers as pods. docs/kubernetes.md says how to make the Secret.
# Whoever can make pods in a namespace can read its Secrets, so this is not the API's namespace.
apiVersion: v1
kind: Namespace
metadata: {name: paceline-workers}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pool, namespace: paceline-workers}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pool, namespace: paceline-workers}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pool, namespace: paceline-workers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pool}
subjects: [{kind: ServiceAccount, name: pool, namespace: paceline-workers}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: pool, namespace: paceline-workers}
data:
  # Each worker's pod. Add what yours need, such as a nodeSelector.
  pod.yaml: |
    apiVersion: v1
    kind: Pod
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: worker
          image: registry.example.com/paceline:latest
          resources: {limits: {nvidia.com/gpu: 1, cpu: 4, memory: 16Gi}}
          env:
            - name: PACELINE_WORKER_TOKEN
              valueFrom: {secretKeyRef: {name: worker-token, key: token}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pool, namespace: paceline-workers}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app: paceline-pool}}
  template:
    metadata: {labels: {app: paceline-pool}}
    spec:
      serviceAccountName: pool
      enableServiceLinks: false
      containers:
        - name: pool
          image: registry.example.com/paceline:latest
          command: [paceline, pool, kubernetes]
          args: [--name=gpus, --max-workers=4, --devices=1, --accelerator=cuda, --pod=/etc/paceline/pod.yaml]
          env:
            - {name: PACELINE_URL, value: "http://api.paceline.svc:8470"}
            - name: PACELINE_WORKER_TOKEN
              valueFrom: {secretKeyRef: {name: worker-token, key: token}}
          resources: {requests: {cpu: 50m, memory: 256Mi}}
          volumeMounts: [{name: pod, mountPath: /etc/paceline}]
      volumes: [{name: pod, configMap: {name: pool}}]

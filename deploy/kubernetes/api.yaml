# Paceline's API and dashboard. docs/kubernetes.md says how to build the image, and how to make the Secret.
apiVersion: v1
kind: Namespace
metadata: {name: paceline}
---
apiVersion: batch/v1
kind: Job
metadata: {name: migrate, namespace: paceline}
spec:
  ttlSecondsAfterFinished: 600  # so that the next `kubectl apply` runs it again
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: migrate
          image: registry.example.com/paceline:latest
          command: [paceline, migrate]
          envFrom: [{secretRef: {name: paceline}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: paceline}
spec:
  replicas: 2
  selector: {matchLabels: {app: paceline-api}}
  template:
    metadata: {labels: {app: paceline-api}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: api
          image: registry.example.com/paceline:latest
          command: [paceline, api, --host, 0.0.0.0, --port, "8470"]
          envFrom: [{secretRef: {name: paceline}}]
          ports: [{name: http, containerPort: 8470}]
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
          resources: {requests: {cpu: 500m, memory: 1Gi}}
          # Uploads pass through it.
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: paceline}
spec:
  selector: {app: paceline-api}
  ports: [{name: http, port: 8470, targetPort: http}]

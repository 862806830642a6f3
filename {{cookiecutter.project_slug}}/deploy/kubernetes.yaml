# First:  kubectl create secret generic my-service --from-env-file=.env   (with APP_API_KEYS set)
# APP_DATABASE_URL in it must name a PostgreSQL server.  # [storage]
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "my-service"
spec:
  replicas: 2 # One process uses one core. For more capacity, add replicas.
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: "my-service" }
  template:
    metadata:
      labels: { app: "my-service" }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # Longer than delay + drain + cleanup + 1 s. tests/kit/test_deploy.py keeps it so.
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false # A Service named "app" would set APP_PORT.
      automountServiceAccountToken: false
      # [agent only] volumes:
      # [agent only]   - { name: state, emptyDir: {} } # It outlives the container, but not the pod.
      containers:
        - name: service
          image: "my-service:0.1.0"
          ports:
            - { name: http, containerPort: 8000 }
          # [agent only] volumeMounts:
          # [agent only]   - { name: state, mountPath: /state }
          envFrom:
            - secretRef: { name: "my-service" }
          env:
            - { name: APP_HOST, value: "0.0.0.0" }
            - { name: APP_PORT, value: "8000" }
            # In place of a preStop sleep: keep serving until the endpoint has been removed.
            - { name: APP_DRAIN_DELAY, value: "5" }
            - { name: APP_DRAIN_TIMEOUT, value: "20" }
            - { name: APP_CLEANUP_TIMEOUT, value: "3" }
          # Five minutes for a slow start, such as a migration. The other probes wait for it.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 4
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
---
apiVersion: v1
kind: Service
metadata:
  name: "my-service"
spec:
  selector: { app: "my-service" }
  ports:
    - { name: http, port: 80, targetPort: http }

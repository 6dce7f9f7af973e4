# Needs the secret: kubectl create secret generic vllm-api-key --from-literal=key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: granite-cache # weights and compiled programs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: granite
spec:
  replicas: 1
  strategy:
    type: Recreate # a new pod would wait for the card and the volume that the old one holds
  progressDeadlineSeconds: 3900
  selector:
    matchLabels:
      app: granite
  template:
    metadata:
      labels:
        app: granite
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      schedulerName: spyre-scheduler
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named vllm would set VLLM_PORT
      terminationGracePeriodSeconds: 100 # preStop, --shutdown-timeout, and 30 s to exit
      securityContext:
        runAsNonRoot: true
        fsGroup: 1001 # remove it on OpenShift, which picks its own
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: registry.example.com/vllm-spyre:0.3.0
          args:
            - vllm
            - serve
            - ibm-granite/granite-3.3-8b-instruct
            - --tensor-parallel-size=1
            - --max-model-len=3072
            - --max-num-seqs=16
            - --port=8000
            - --shutdown-timeout=60
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: vllm-api-key
                  key: key
            - name: VLLM_ENGINE_READY_TIMEOUT_S
              value: "3600"
            - name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
              value: "60"
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "8"
              memory: 128Gi
            limits:
              memory: 128Gi
              ibm.com/spyre_pf: 1 # one for each rank
          startupProbe: # an hour, for a download and a compile
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # it still serves while balancers learn that the pod is going
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: granite-cache
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: granite
spec:
  selector:
    app: granite
  ports:
    - { name: http, port: 8000, targetPort: http }

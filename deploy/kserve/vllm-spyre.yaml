# Needs the secret: kubectl create secret generic vllm-api-key --from-literal=key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-spyre-cache # compiled programs
spec:
  accessModes: [ReadWriteMany] # for all the models of this runtime
  resources:
    requests:
      storage: 50Gi
---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: vllm-spyre
spec:
  annotations:
    prometheus.kserve.io/port: "8000"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: vLLM
  containers:
    - name: kserve-container
      image: registry.example.com/vllm-spyre:0.3.0
      args:
        - vllm
        - serve
        - /mnt/models
        - --served-model-name={{.Name}}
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
        - containerPort: 8000
          protocol: TCP
      startupProbe: # an hour, for a compile
        httpGet: { path: /health, port: 8000 }
        periodSeconds: 10
        failureThreshold: 360
      readinessProbe:
        httpGet: { path: /ready, port: 8000 }
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: { path: /health, port: 8000 }
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      lifecycle:
        preStop: # it still serves while balancers learn that the pod is going
          exec:
            command: [sleep, "10"]
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
        - { name: cache, mountPath: /cache }
        - { name: shared-memory, mountPath: /dev/shm }
  volumes:
    - name: cache
      persistentVolumeClaim:
        claimName: vllm-spyre-cache
    - name: shared-memory
      emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: granite
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 1
    deploymentStrategy:
      type: Recreate # a new pod would wait for the card that the old one holds
    schedulerName: spyre-scheduler
    enableServiceLinks: false
    terminationGracePeriodSeconds: 100 # preStop, --shutdown-timeout, and 30 s to exit
    securityContext:
      fsGroup: 1001 # remove it on OpenShift, which picks its own
    model:
      runtime: vllm-spyre
      modelFormat:
        name: vLLM
      storageUri: hf://ibm-granite/granite-3.3-8b-instruct
      args:
        - --tensor-parallel-size=1
        - --max-model-len=3072
        - --max-num-seqs=16
      resources:
        requests:
          cpu: "8"
          memory: 128Gi
        limits:
          cpu: "8" # or KServe sets its own, of 1
          memory: 128Gi
          ibm.com/spyre_pf: 1 # one for each rank. docs/deployment.md has the other resources

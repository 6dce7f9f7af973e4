# Not run on a cluster. Needs KServe with llm-d's router 0.9, a gateway, and the secret:
#   kubectl create secret generic vllm-api-key --from-literal=key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-spyre-llm-d-cache # compiled programs
spec:
  accessModes: [ReadWriteMany] # for all the replicas
  resources:
    requests:
      storage: 50Gi
---
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: granite
spec:
  model:
    uri: hf://ibm-granite/granite-3.3-8b-instruct
    name: granite
  replicas: 2
  router:
    gateway: {}
    route: {}
    scheduler:
      config:
        inline:
          apiVersion: llm-d.ai/v1alpha1
          kind: EndpointPickerConfig
          plugins:
            - type: single-profile-handler
            - type: approx-prefix-cache-producer # remembers where it sent each prompt
              parameters:
                blockSizeTokens: 64 # the card's, which no flag changes
            - type: prefix-cache-scorer
            - type: queue-scorer
            - type: kv-cache-utilization-scorer
            - type: max-score-picker
          schedulingProfiles:
            - name: default
              plugins:
                - { pluginRef: prefix-cache-scorer, weight: 3 }
                - { pluginRef: queue-scorer, weight: 2 }
                - { pluginRef: kv-cache-utilization-scorer, weight: 2 }
                - { pluginRef: max-score-picker }
  template: # KServe merges this into its own, which has the probes' scheme and the certificates
    schedulerName: spyre-scheduler
    enableServiceLinks: false
    terminationGracePeriodSeconds: 100 # preStop, --shutdown-timeout, and 30 s to exit
    securityContext:
      fsGroup: 1001 # remove it on OpenShift, which picks its own
    containers:
      - name: main
        image: registry.example.com/vllm-spyre:0.3.0
        command: # KServe's own has no login shell, which the image's set-up of the cards needs
          - bash
          - -lc
          - >-
            exec "$@" {{ if .GlobalConfig.EnableTLS }}--enable-ssl-refresh
            --ssl-certfile=/var/run/kserve/tls/tls.crt
            --ssl-keyfile=/var/run/kserve/tls/tls.key{{ end }}
          - --
        args:
          - vllm
          - serve
          - /mnt/models
          - --served-model-name
          - "{{ .Spec.Model.Name }}"
          - publishers/{{ .ObjectMeta.Namespace }}/models/{{ .Spec.Model.Name }}
          - --port=8000
          - --shutdown-timeout=60
          - --tensor-parallel-size=4
          - --max-model-len=32768
          - --max-num-seqs=32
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
        resources:
          requests:
            cpu: "8"
            memory: 150Gi
          limits:
            memory: 150Gi
            ibm.com/spyre_pf: 4 # one for each rank. docs/deployment.md has the other resources
        startupProbe: # an hour, for a compile
          httpGet: { path: /health, port: 8000 }
          periodSeconds: 10
          failureThreshold: 360
        readinessProbe:
          httpGet: { path: /ready, port: 8000 }
          periodSeconds: 5
          failureThreshold: 3
        livenessProbe:
          httpGet: { path: /health, port: 8000 }
          failureThreshold: 6
        lifecycle:
          preStop: # it still serves while the router learns that the pod is going
            exec:
              command: [sleep, "10"]
        securityContext:
          readOnlyRootFilesystem: false # as in the other manifests
        volumeMounts:
          - { name: cache, mountPath: /cache }
    volumes:
      - name: cache
        persistentVolumeClaim:
          claimName: vllm-spyre-llm-d-cache
      - name: dshm # KServe mounts it at /dev/shm
        emptyDir: { medium: Memory, sizeLimit: 2Gi }

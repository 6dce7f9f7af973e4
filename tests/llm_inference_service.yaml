# The schema of KServe's LLMInferenceService, cut down to the fields that deploy/llm-d uses. To use
# another field, add it from these sources, which are both under the Apache License 2.0:
# - The KServe Authors: pkg/apis/serving/v1alpha2/llm_inference_service_types.go in kserve/kserve, at
#   01b1241038b391834773d94a40299999d5e442c5. KServe generates its CRD from that file.
# - The Kubernetes Authors, for `template`: the PodSpec of 1.37, as kubernetes-validate ships it.
type: object
properties:
  apiVersion:
    enum: [serving.kserve.io/v1alpha2]
  kind:
    enum: [LLMInferenceService]
  metadata:
    type: object
    properties:
      name: {type: string}
  spec:
    type: object
    properties:
      model:
        type: object
        properties:
          uri: {type: string}
          name: {type: string}
        required: [uri]
      replicas: {type: integer, minimum: 0}
      router:
        type: object
        properties:
          gateway:
            type: object
            properties: {}
          route:
            type: object
            properties: {}
          scheduler:
            type: object
            properties:
              config:
                type: object
                properties:
                  inline: {type: object}
      template:
        type: object
        required: [containers]
        properties:
          schedulerName: {type: string}
          enableServiceLinks: {type: boolean}
          terminationGracePeriodSeconds: {type: integer}
          securityContext:
            type: object
            properties:
              fsGroup: {type: integer}
          containers:
            type: array
            items:
              type: object
              required: [name]
              properties:
                name: {type: string}
                image: {type: string}
                command:
                  type: array
                  items: {type: string}
                args:
                  type: array
                  items: {type: string}
                env:
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                      valueFrom:
                        type: object
                        properties:
                          secretKeyRef:
                            type: object
                            required: [key]
                            properties:
                              name: {type: string}
                              key: {type: string}
                      value: {type: string}
                ports:
                  type: array
                  items:
                    type: object
                    required: [containerPort]
                    properties:
                      containerPort: {type: integer}
                      protocol: {type: string}
                resources:
                  type: object
                  properties:
                    requests:
                      type: object
                      additionalProperties:
                        type: [string, number]
                    limits:
                      type: object
                      additionalProperties:
                        type: [string, number]
                startupProbe:
                  type: object
                  properties:
                    httpGet:
                      type: object
                      required: [port]
                      properties:
                        path: {type: string}
                        port:
                          type: [string, integer]
                    periodSeconds: {type: integer}
                    failureThreshold: {type: integer}
                readinessProbe:
                  type: object
                  properties:
                    httpGet:
                      type: object
                      required: [port]
                      properties:
                        path: {type: string}
                        port:
                          type: [string, integer]
                    periodSeconds: {type: integer}
                    failureThreshold: {type: integer}
                livenessProbe:
                  type: object
                  properties:
                    httpGet:
                      type: object
                      required: [port]
                      properties:
                        path: {type: string}
                        port:
                          type: [string, integer]
                    failureThreshold: {type: integer}
                lifecycle:
                  type: object
                  properties:
                    preStop:
                      type: object
                      properties:
                        exec:
                          type: object
                          properties:
                            command:
                              type: array
                              items: {type: string}
                securityContext:
                  type: object
                  properties:
                    readOnlyRootFilesystem: {type: boolean}
                volumeMounts:
                  type: array
                  items:
                    type: object
                    required: [name, mountPath]
                    properties:
                      name: {type: string}
                      mountPath: {type: string}
          volumes:
            type: array
            items:
              type: object
              required: [name]
              properties:
                name: {type: string}
                persistentVolumeClaim:
                  type: object
                  required: [claimName]
                  properties:
                    claimName: {type: string}
                emptyDir:
                  type: object
                  properties:
                    medium: {type: string}
                    sizeLimit:
                      type: [string, number]

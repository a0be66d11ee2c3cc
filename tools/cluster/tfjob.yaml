# A chief and two workers under Kubeflow's training operator, with a Redis of their own.
#
#   kubectl create secret generic lockstep-redis --from-literal=password="$(openssl rand -hex 16)"
#   kubectl apply -f tools/cluster/tfjob.yaml
#
# It needs the image of tools/cluster/Dockerfile, and a ReadWriteMany claim named lockstep-shared.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: lockstep
spec:
  runPolicy:
    backoffLimit: 20
  tfReplicaSpecs:
    Chief:
      replicas: 1
      # ExitCode would take status 75, pre-empted and saved, for a permanent failure.
      restartPolicy: OnFailure
      template: &task
        metadata:
          labels: {app: lockstep}
        spec:
          # Long enough to commit a checkpoint after SIGTERM.
          terminationGracePeriodSeconds: 120
          securityContext: {fsGroup: 1000}
          containers:
            - name: tensorflow  # The operator gives TF_CONFIG to the container of this name.
              image: lockstep:latest
              imagePullPolicy: IfNotPresent
              args:
                - train
                - --gin_file=gin/imitation.gin
                - --gin_param=Records.paths="/shared/rollouts"
                # Long enough for a pod to be scheduled again, and to pull its image.
                - --gin_param=Run.timeout_seconds=600
                - --run_dir=/shared/runs/imitation
              env:
                - name: REDIS_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: lockstep-redis, key: password}
                - name: REDIS_URL
                  value: redis://:$(REDIS_PASSWORD)@lockstep-redis:6379
              resources:
                requests: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: lockstep-shared}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *task
---
# Redis holds nothing that the run cannot lose, so it has no volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-redis
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the tasks between them.
  selector:
    matchLabels: {app: lockstep-redis}
  template:
    metadata:
      labels: {app: lockstep-redis}
    spec:
      containers:
        - name: redis
          image: redis:7
          command:
            - sh
            - -c
            - |
              exec redis-server - <<EOF
              requirepass $REDIS_PASSWORD
              save ""
              EOF
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: lockstep-redis, key: password}
          ports:
            - containerPort: 6379
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-redis
spec:
  selector: {app: lockstep-redis}
  ports:
    - port: 6379
---
# TensorFlow's worker ports have no authentication, so only the run's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [lockstep, lockstep-redis]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: lockstep}

# Three ranks as a Kubernetes indexed job. Put your own image below, and make the secret first:
#   kubectl create secret generic training --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
apiVersion: v1
kind: Service
metadata:
  name: training
spec:
  clusterIP: None  # headless: it only gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: training
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed  # sets JOB_COMPLETION_INDEX, and calls the pods training-0, training-1 and so on
  completions: 3
  parallelism: 3
  backoffLimit: 3  # a pod that fails is replaced, and its replacement joins the others
  template:
    spec:
      subdomain: training
      restartPolicy: Never
      containers:
        - name: training
          image: your-image
          command: [training]
          env:
            - name: COTERIE_SIZE
              value: "3"
            - name: COTERIE_MEET_AT
              value: training-0.training:7070
            - name: COTERIE_CONNECT_TIMEOUT  # a pod may wait for its node and its image
              value: 10m
            - name: COTERIE_SECRET
              valueFrom:
                secretKeyRef: {name: training, key: secret}

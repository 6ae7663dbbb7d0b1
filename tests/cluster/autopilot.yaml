# A model of what GKE Autopilot refuses in a pod, for namespaces with the label `autopilot`.
# Where a rule has changed over time, this has the stricter form. A pod that is `restricted` meets its rules on security.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: autopilot}
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: autopilot, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    # Untyped, since the type checker does not know quantities.
    - name: pod
      expression: dyn(object.spec)
    - name: selector
      expression: variables.pod.?nodeSelector.orValue({})
    - name: card
      expression: variables.selector[?'cloud.google.com/gke-accelerator'].orValue('')
    - name: containers
      expression: variables.pod.containers + variables.pod.?initContainers.orValue([]).filter(it, has(it.restartPolicy))
    - name: gpu
      expression: variables.containers.exists(it, it.resources.?limits[?'nvidia.com/gpu'].hasValue())
    - name: nodeTerms
      expression: >-
        variables.pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])
    - name: podRules
      expression: >-
        ['podAffinity', 'podAntiAffinity'].map(kind, variables.pod.?affinity.orValue({})[?kind].orValue({}))
    # Millicores and bytes. A container that requests no disk is given 1Gi.
    - name: cpu
      expression: >-
        variables.containers.map(it, quantity(it.resources.requests.cpu).asApproximateFloat() * 1000.0).sum()
    - name: memory
      expression: variables.containers.map(it, quantity(it.resources.requests.memory).asInteger()).sum()
    - name: disk
      expression: >-
        variables.containers.map(it, quantity(it.resources.requests[?'ephemeral-storage'].orValue('1Gi')).asInteger()).sum()
    - name: keys
      expression: >-
        ['compute-class', 'machine-family', 'gke-spot', 'gke-accelerator', 'gke-accelerator-count', 'gke-gpu-driver-version']
          .map(it, 'cloud.google.com/' + it)
        + ['topology.kubernetes.io/region', 'topology.kubernetes.io/zone', 'kubernetes.io/os', 'kubernetes.io/arch']
    # Cores and GiB of a pod with one such GPU, or with none.
    - name: most
      expression: >-
        {'': [30, 110], 'nvidia-tesla-t4': [46, 287], 'nvidia-l4': [31, 115], 'nvidia-tesla-a100': [11, 74],
         'nvidia-a100-80gb': [11, 148]}
    # With several A100s it may have at least so many times as much.
    - name: times
      expression: >-
        variables.card.contains('a100')
          ? variables.containers.map(it, quantity(it.resources.?limits[?'nvidia.com/gpu'].orValue('0')).asInteger()).sum() : 1
  validations:
    # From Google's "Deploy GPU workloads in Autopilot".
    - message: a GPU needs an accelerator
      expression: >-
        !variables.gpu || variables.card != '' || 'cloud.google.com/compute-class' in variables.selector
    - message: unknown accelerator
      expression: variables.card in variables.most

    # From its "Resource requests in Autopilot".
    - message: too much CPU
      expression: variables.cpu <= double(variables.most[variables.card][0] * variables.times * 1000)
    - message: too much memory
      expression: variables.memory <= variables.most[variables.card][1] * variables.times * quantity('1Gi').asInteger()
    - message: too much ephemeral storage
      expression: variables.gpu || variables.disk <= quantity('10Gi').asInteger()
    - message: too small for anti-affinity
      expression: >-
        variables.gpu || !variables.pod.?affinity.?podAntiAffinity.hasValue()
        || (variables.cpu >= 500.0 && variables.memory >= quantity('512Mi').asInteger())

    # From the messages with which it refuses pods.
    - message: a GPU's toleration needs a GPU
      expression: >-
        variables.gpu || !variables.pod.?tolerations.orValue([]).exists(it, it.?key.orValue('') == 'nvidia.com/gpu')
    - message: unlisted key in the node selector
      expression: variables.selector.all(key, key in variables.keys)
    - message: unlisted key in the node affinity
      expression: variables.nodeTerms.all(term, term.matchExpressions.all(it, it.key in variables.keys))

    # From an early edition of its overview. The present list may be longer.
    - message: unlisted topology key
      expression: >-
        variables.podRules.all(rule, (
            rule.?requiredDuringSchedulingIgnoredDuringExecution.orValue([])
            + rule.?preferredDuringSchedulingIgnoredDuringExecution.orValue([]).map(it, it.podAffinityTerm)
          ).all(term, term.topologyKey in ['topology.kubernetes.io/region', 'topology.kubernetes.io/zone']))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: autopilot}
spec: {policyName: autopilot, validationActions: [Deny]}

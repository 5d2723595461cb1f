{{- $data := dict }}
{{- range $name, $secret := pick .Values "apiKey" "hubToken" }}
{{- if $secret.value }}
{{- if $secret.existingSecret }}{{ fail (printf "%s has both a value and an existingSecret; give one" $name) }}{{ end }}
{{- if hasKey $data $secret.key }}{{ fail "apiKey.key and hubToken.key are the same; change one" }}{{ end }}
{{- $_ := set $data $secret.key (b64enc $secret.value) }}
{{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata: {{- include "penstock.metadata" . | nindent 2 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}

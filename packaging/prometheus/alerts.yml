groups:
  - name: plait
    rules:
      - alert: PlaitDown
        expr: up{job=~"plait.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer; run `plait doctor` there"

      - alert: PlaitPeerDown
        expr: plait_peer_up == 0 unless plait_peer_revoked == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.peer }}; run `plait doctor`"

      - alert: PlaitChannelDown
        expr: plait_channel_failing == 1 and ignoring (channel) plait_peer_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Channel {{ $labels.channel }} to {{ $labels.peer }} is down or refused, and its traffic is dropped"

      - alert: PlaitSiteFault
        expr: plait_warning{kind=~"kernel|rule|revoked|clone|store"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a fault of the kind {{ $labels.kind }}; run `plait doctor` there"

      - alert: PlaitSiteWarning
        expr: plait_warning{kind=~"route|forwarding|table|key_exchange"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a warning of the kind {{ $labels.kind }}; run `plait doctor` there"

      - alert: PlaitPathDown
        expr: plait_path_up == 0 and ignoring (path) plait_peer_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Path {{ $labels.path }} to {{ $labels.peer }} is down, and another carries its traffic"

      - alert: PlaitPathOverTcp
        expr: plait_path_tcp == 1 and plait_path_up == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Path {{ $labels.path }} to {{ $labels.peer }} runs over TCP; unless that is meant, UDP is blocked"

      - alert: PlaitPathLossy
        expr: avg_over_time(plait_path_loss_ratio[5m]) > 0.02 and plait_path_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Path {{ $labels.path }} to {{ $labels.peer }} loses {{ $value | humanizePercentage }} of packets"

      - alert: PlaitUrgentTrafficWaits
        expr: plait_channel_queue_delay_seconds > 0.05 and plait_channel_priority <= 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Channel {{ $labels.channel }} to {{ $labels.peer }} has a standing queue; see `plait top`"

      - alert: PlaitPacketsRefused
        expr: rate(plait_drops_total{reason=~"auth|source|destination|channel"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Packets from {{ $labels.peer }} are refused ({{ $labels.reason }}): wrong routes, or tampering"

      # Certificates are renewed daily. With a cert_lifetime under 45 days, lower this limit.
      - alert: PlaitCertificateExpires
        expr: plait_cert_expiry_timestamp_seconds - time() < 30 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} is not being renewed; check its link to the authority"

      - alert: PlaitCaExpires
        # A company's CA may be made for a year or less. The site then warns only in the last third of that.
        expr: plait_ca_expiry_timestamp_seconds - time() < 365 * 86400 and ignoring (kind) plait_warning{kind="ca_expiry"}
        labels: {severity: warning}
        annotations:
          summary: "The network's CA expires within a year"

      - alert: PlaitRevocationsStale
        expr: plait_crl_stale_timestamp_seconds < time()
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had no revocation list for a week; check its link to the authority"

      - alert: PlaitClockSkew
        expr: abs(plait_peer_clock_skew_seconds) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of {{ $labels.instance }} and {{ $labels.peer }} differ; run NTP on both"

  - name: plait-proxy
    rules:
      - alert: PlaitProxyCertificateExpires
        expr: plait_proxy_cert_expiry_timestamp_seconds{cert!~"acme:.*"} - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.instance }} expires within two weeks; renew it, and reload the proxy"

      # A certificate from ACME may live for only days, so it is the failure to renew that counts.
      - alert: PlaitProxyOrderFails
        expr: plait_proxy_acme_failures > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot order {{ $labels.cert }}; its log has the reason"

      - alert: PlaitProxyHasNoCertificate
        expr: plait_proxy_cert_expiry_timestamp_seconds{cert=~"acme:.*"} < time()
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no valid certificate for {{ $labels.cert }}; its log has the reason"

      - alert: PlaitProxyStateNotSaved
        expr: plait_proxy_acme_saved == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its ACME state; its log has the reason"

      - alert: PlaitProxyTokenDown
        expr: plait_proxy_token_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot sign for {{ $labels.cert }}; `plait check` says why"

      - alert: PlaitProxyRevocationListExpires
        expr: plait_proxy_crl_expiry_timestamp_seconds - time() < 6 * 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses clients once {{ $labels.crl }} has expired; renew it, and reload"

      - alert: PlaitProxyReloadFailed
        expr: plait_proxy_reload_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its last reload, and serves its old settings"

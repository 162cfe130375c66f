# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: an outage raises one alert, and what was revoked raises none
    interval: 1m
    input_series:
      - {series: 'plait_peer_up{peer="dead"}', values: 0x20}
      - {series: 'plait_path_up{peer="dead",path="main"}', values: 0x20}
      - {series: 'plait_channel_failing{peer="dead",channel="data"}', values: 1x20}
      - {series: 'plait_peer_up{peer="revoked"}', values: 0x20}
      - {series: 'plait_peer_revoked{peer="revoked"}', values: 1x20}
      - {series: 'plait_peer_up{peer="limping"}', values: 1x20}
      - {series: 'plait_path_up{peer="limping",path="main"}', values: 0x20}
      - {series: 'plait_channel_failing{peer="limping",channel="data"}', values: 1x20}
      - {series: 'plait_channel_failing{peer="limping",channel="sync"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, peer, channel) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PlaitPeerDown",peer="dead"}', value: 1}
          - {labels: '{alertname="PlaitPathDown",peer="limping"}', value: 1}
          - {labels: '{alertname="PlaitChannelDown",peer="limping",channel="data"}', value: 1}

  - name: a certificate with 29 days left raises an alert, and one with 89 does not
    interval: 1m
    input_series:
      - {series: 'plait_cert_expiry_timestamp_seconds{instance="late"}', values: 2505600x90}
      - {series: 'plait_cert_expiry_timestamp_seconds{instance="well"}', values: 7689600x90}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="PlaitCertificateExpires",instance="late"}', value: 1}

  - name: a fault of the site's own raises an alert, and a pending restart does not
    interval: 1m
    input_series:
      - {series: 'plait_warning{kind="clone"}', values: 1x20}
      - {series: 'plait_warning{kind="forwarding"}', values: 1x20}
      - {series: 'plait_warning{kind="restart"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, kind) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PlaitSiteFault",kind="clone"}', value: 1}
          - {labels: '{alertname="PlaitSiteWarning",kind="forwarding"}', value: 1}

  - name: a short-lived certificate from ACME raises no alert, and a fault of the CA, the store or a token does
    interval: 1m
    input_series:
      - {series: 'plait_proxy_cert_expiry_timestamp_seconds{cert="acme:well"}', values: 86400x90}
      - {series: 'plait_proxy_acme_failures{cert="acme:well"}', values: 0x90}
      - {series: 'plait_proxy_cert_expiry_timestamp_seconds{cert="acme:none"}', values: 0x90}
      - {series: 'plait_proxy_acme_failures{cert="acme:none"}', values: 3x90}
      - {series: 'plait_proxy_cert_expiry_timestamp_seconds{cert="a.pem"}', values: 86400x90}
      - {series: 'plait_proxy_token_up{cert="a.pem"}', values: 0x90}
      - {series: plait_proxy_acme_saved, values: 0x90}
    promql_expr_test:
      - expr: count by (alertname, cert) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="PlaitProxyOrderFails",cert="acme:none"}', value: 1}
          - {labels: '{alertname="PlaitProxyHasNoCertificate",cert="acme:none"}', value: 1}
          - {labels: '{alertname="PlaitProxyCertificateExpires",cert="a.pem"}', value: 1}
          - {labels: '{alertname="PlaitProxyTokenDown",cert="a.pem"}', value: 1}
          - {labels: '{alertname="PlaitProxyStateNotSaved"}', value: 1}

  - name: a CA that was made for under a year raises no alert until its site warns
    interval: 1m
    input_series:
      - {series: 'plait_ca_expiry_timestamp_seconds{instance="young"}', values: 9000000x2}
      - {series: 'plait_ca_expiry_timestamp_seconds{instance="old"}', values: 9000000x2}
      - {series: 'plait_warning{instance="old",kind="ca_expiry"}', values: 1x2}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="PlaitCaExpires"})
        eval_time: 2m
        exp_samples:
          - {labels: '{instance="old"}', value: 1}

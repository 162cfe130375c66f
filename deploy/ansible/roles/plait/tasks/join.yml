---
# The token goes from one command's output to the other's input. Pipelining keeps it off the member's disk. As no_log
# hides errors too, each command's standard error, which never holds the token, is shown by a task of its own.
- name: Enrol
  when: not ansible_check_mode
  block:
    - name: Invite the site
      ansible.builtin.command:
        argv: >-
          {{ ['plait', 'invite', '--expires=1h', '--preference=' ~ plait_preference]
             + (['--replace'] if plait_estranged and plait_state != 'unknown' else [])
             + (['--hub'] if plait_hub | bool else [])
             + (['--endpoint=' ~ plait_endpoint] if plait_endpoint else [])
             + (['--address=' ~ plait_address] if plait_address else [])
             + plait_routes_wanted | map('regex_replace', '^', '--route=') | list
             + plait_tags_wanted | map('regex_replace', '^', '--tag=') | list
             + ['--', plait_name] }}
      delegate_to: "{{ plait_authority }}"
      register: plait_invitation
      changed_when: plait_invitation.rc == 0
      failed_when: false
      no_log: true

    - name: Report a refused invitation
      ansible.builtin.fail:
        msg: "{{ plait_invitation.stderr }}"
      when: plait_invitation.rc != 0

    - name: Join the network
      ansible.builtin.command:
        argv: [plait, join, "-"]
        stdin: "{{ plait_invitation.stdout }}"
      vars:
        ansible_pipelining: true
      register: plait_joined
      changed_when: plait_joined.rc == 0
      failed_when: false
      no_log: true

    - name: Report a failure to join
      ansible.builtin.fail:
        msg: "{{ plait_joined.stderr }}"
      when: plait_joined.rc != 0

---
- name: Copy the package
  ansible.builtin.copy:
    src: "{{ plait_package }}"
    dest: /var/cache/plait.deb
    mode: "0644"
  register: plait_copy
  when: plait_package | length > 0

- name: Install the package
  ansible.builtin.apt:
    deb: /var/cache/plait.deb
  when: plait_package | length > 0 and not (ansible_check_mode and plait_copy is changed)

# Never turned off again, since other programs may have come to rely on it.
- name: Forward packets
  when: plait_forwards
  block:
    - name: Forward at every boot
      ansible.builtin.lineinfile:
        path: /etc/sysctl.d/90-plait.conf
        regexp: ^net\.ipv4\.ip_forward\b
        line: net.ipv4.ip_forward=1
        create: true
        mode: "0644"

    - name: Read whether the host forwards
      ansible.builtin.slurp:
        src: /proc/sys/net/ipv4/ip_forward
      register: plait_forwarding

    - name: Forward now
      ansible.builtin.command: sysctl -w net.ipv4.ip_forward=1
      changed_when: true
      when: plait_forwarding.content | b64decode | trim != '1'

#!/usr/bin/env bash
# Runs the rdma transport over real verbs with no RDMA hardware: a virtual machine sees this
# machine's files read-only, and has no network but the kernel's Soft-RoCE on a dummy interface.
#
# For Debian on x86-64, with:
#   apt-get install qemu-system-x86 busybox-static kmod iproute2 libfabric1
# It unpacks Debian's kernel under build/, and installs nothing. PYTHON is the interpreter of an
# environment that `make dev` has set up. Arguments go to pytest.
set -euo pipefail

cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin:/sbin
python=$(realpath --no-symlinks "${PYTHON:?}")
work=$PWD/build/rdma
for tool in qemu-system-x86_64 busybox modprobe rdma; do
  command -v $tool >/dev/null || { echo "$tool is missing; see the top of $0" >&2; exit 2; }
done

mkdir -p "$work"
if [[ ! -e $work/kernel/.unpacked ]]; then
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  rm -rf "$work/kernel" "$work"/*.deb
  (cd "$work" && apt-get download "$package" && dpkg -x ./*.deb kernel && rm ./*.deb)
  [[ -e $work/kernel/lib ]] || ln -s usr/lib "$work/kernel/lib"
  depmod -b "$work/kernel" "$(ls "$work/kernel/lib/modules")"
  touch "$work/kernel/.unpacked"
fi
version=$(ls "$work/kernel/lib/modules")

compile() { "${CXX:-g++}" -std=c++20 -Iplugin -Iplugin/include "$@"; }
compile -r -o "$work/fabric.o" plugin/{base/{fd,text},net/address,transport/rdma/{fabric,providers}}.cc
for program in keys closing; do
  compile -o "$work/$program" "tests/rdma/$program.cc" "$work/fabric.o" -ldl
done

root=$work/initramfs
rm -rf "$root" && mkdir -p "$root"/{bin,host,modules}
cp "$(command -v busybox)" "$root/bin/"
modprobe -d "$work/kernel" -S "$version" --show-depends -a \
  virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe rdma_ucm ib_uverbs |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
  while read -r module; do
    cp "$module" "$root/modules/" && echo "insmod /modules/${module##*/}"
  done >"$root/load"

cat >"$root/guest" <<END
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/dev/shm TMPDIR=/dev/shm
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export FI_UNIVERSE_SIZE=64  # Soft-RoCE's queues are too short for the default.
export MALLOC_PERTURB_=165  # Freed memory is overwritten, so that using it crashes.
ulimit -l unlimited
ip link set lo up
ip link add d0 type dummy
ip address add 198.51.100.1/24 dev d0
ip link set d0 up
rdma link add rxe0 type rxe netdev d0
cd ${PWD@Q}
for provider in verbs tcp; do FI_PROVIDER=\$provider build/rdma/keys; done
FI_PROVIDER=verbs build/rdma/closing
${python@Q} -m pytest -p no:cacheprovider --color=no -v -s tests/rdma/verbs.py ${*@Q}
END
cat >"$root/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
. /load
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm && mount -t tmpfs shm /host/dev/shm
hostname localhost
chroot /host /bin/bash -c "$(cat /guest)"
echo "The guest's status: $?"
poweroff -f
END
chmod +x "$root/init"
(cd "$root" && find . | busybox cpio -o -H newc) >"$work/initramfs.cpio"

timeout --foreground 1800 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3072 -nic none \
  -display none -serial stdio -no-reboot -kernel "$work/kernel/boot/vmlinuz-$version" \
  -initrd "$work/initramfs.cpio" -append "console=ttyS0 quiet panic=-1" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  </dev/null | tee "$work/log"
grep -q "^The guest's status: 0" "$work/log"

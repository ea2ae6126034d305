package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
)

func TestFlagsAsPeopleTypeThem(t *testing.T) {
	server := rnetCommand(t, "perf", "-listen", " SHM://"+anyPort+"\r", "-allow", "127.0.0.0/8, ::1,", "-max-conns", " 8").start()
	rows := perfRows(t, server.address(), "-transports", `"SHM, tcp,"`, "-mode", "Latency,", "-time", "10 MS", "-size", "1.5 kb, 2Ki .. 4KiB,1M,")
	var sizes []int
	for _, row := range rows {
		sizes = append(sizes, row.Size)
	}
	assert.Equal(t, []int{1536, 2048, 4096, 1 << 20}, sizes)
}

func TestEmptyAllowListDoesNotAdmitAll(t *testing.T) {
	for _, list := range []string{"", ",", `""`} {
		assert.Contains(t, rnetCommand(t, "cat", "-listen", anyPort, "-allow", list).exits(exitUsage).stderr.String(), "list is empty")
	}
}

func TestDoctorJudgesVariables(t *testing.T) {
	for _, c := range []struct {
		variables string
		status    doctor.Status
		detail    string
	}{
		{"RNET_MEMORY_LIMIT=512M", doctor.OK, `"512M" is 512 MiB`},
		{"RNET_SHM_USERS=root,7,", doctor.OK, "user ids 0 7"},
		{"RNET_MEMORY_LIMIT=512", doctor.Warn, "only 512 B"},
		{"RNET_MEMORY_LIMIT=lots", doctor.Fail, `RNET_MEMORY_LIMIT: "lots"`},
		{"RNET_UNREAD_LIMIT=0", doctor.Fail, `RNET_UNREAD_LIMIT: "0"`},
		{"RNET_SHM_USERS=no-such-user", doctor.Fail, "id -u"},
		{"RNET_LOG=Warn", doctor.OK, "level WARN"},
		{"RNET_LOG=loud", doctor.Fail, "not info, warn or off"},
		{"RNET_DEVICE=no_such_0:1", doctor.Warn, "names no adapter"},
		{"RNET_DEVICE=mlx5_0,mlx5_1", doctor.Fail, "not one adapter"},
		{"RNET_FABRIC=10.0.0.7/24=192.168.5.0/24", doctor.OK, "maps 10.0.0.0/24=192.168.5.0/24"},
		{"RNET_FABRIC=10.0.0.0/24", doctor.Fail, "with = between them"},
		{"RNET_TRANSPORTS=quic", doctor.Fail, "not tcp, shm or rdma"},
		{"RNET_TRANSPORTS=tcp RNET_MEMORY_LIMIT=lots", doctor.Warn, "off for now"},
		{"RNET_TRANSPORT=secret", doctor.Warn, "nearest name is RNET_TRANSPORTS"},
		{"RNET_MEMLIMIT=secret", doctor.Warn, "nearest name is RNET_MEMORY_LIMIT"},
		{"RNET_USERS=secret", doctor.Warn, "nearest name is RNET_SHM_USERS"},
		{"rnet_unread_limit=secret", doctor.Warn, "nearest name is RNET_UNREAD_LIMIT"},
	} {
		t.Run(c.variables, func(t *testing.T) {
			p := rnetCommand(t, "doctor", "-require", "tcp", "-json")
			p.Env = append(p.Env, strings.Fields(c.variables)...)
			code := 0
			if c.status == doctor.Fail {
				code = exitFailure
			}
			var found []doctor.Status
			for _, f := range decode[doctor.Report](p.exits(code)).Findings {
				if f.Check == "environment" && !strings.HasSuffix(f.Detail, "allows tcp") {
					assert.Contains(t, f.Detail, c.detail)
					found = append(found, f.Status)
				}
			}
			require.Equal(t, []doctor.Status{c.status}, found)
			assert.NotContains(t, p.stdout.String(), "secret")
		})
	}
}

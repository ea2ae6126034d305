package settings

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// passwdFile is read here because package os/user would link the C library.
const passwdFile = "/etc/passwd"

// User reads a user's id or name.
func User(s string) (int, error) {
	s = Trim(s)
	if uid, err := parseUID(s); err == nil {
		return uid, nil
	}
	passwd, err := os.ReadFile(passwdFile)
	if err != nil {
		return 0, fmt.Errorf("%q is not a numeric user id, and names cannot be looked up: %w", s, err)
	}
	return userIn(string(passwd), s)
}

func parseUID(s string) (int, error) {
	uid, err := strconv.ParseUint(s, 10, 32)
	return int(uid), err
}

// userIn takes a name in another letter case only if it can mean no one else.
func userIn(passwd, name string) (int, error) {
	var alike []int
	for line := range strings.Lines(passwd) {
		fields := strings.Split(line, ":")
		if len(fields) < 3 || !strings.EqualFold(fields[0], name) {
			continue
		}
		if uid, err := parseUID(fields[2]); err == nil && fields[0] == name {
			return uid, nil
		} else if err == nil {
			alike = append(alike, uid)
		}
	}
	if len(alike) != 1 {
		return 0, fmt.Errorf("%q is not a user in %s: give the number that id -u prints", name, passwdFile)
	}
	return alike[0], nil
}

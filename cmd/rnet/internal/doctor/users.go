package doctor

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/rsock-go/rnet/cmd/rnet/internal/locate"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

func deniesUser(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) && errors.Is(err, syscall.EACCES)
}

// refusedUser finds the user whom this end has refused. A server on network shm
// has no TCP socket to tell it.
var refusedUser = regexp.MustCompile(`shm peer (?:runs|appears) as user (\d+)`)

// explainUser is for a dial in which one end refused the other's user.
func (r *Report) explainUser(server locate.Server, found bool, why error) {
	if !found {
		server = unseenServer
	}
	own := os.Geteuid()
	var fix []string
	if match := refusedUser.FindStringSubmatch(why.Error()); match != nil {
		server.UID, _ = strconv.Atoi(match[1])
		fix = append(fix, allowUser(os.Getenv(settings.SHMUsers.Name), server.UID)+"  # here")
	}
	detail := fmt.Sprintf("the server is on this host, under another user%s, and this is %s", inParentheses(server), userName(own))
	switch seen, mapped := server.Process.Sees(own); {
	case !mapped || locate.IsUnmapped(server.UID):
		detail += ". One end's user namespace does not map the other's user, so RNET_SHM_USERS cannot name it"
		fix = []string{"# run both ends as one user, or in one user namespace"}
	case len(fix) == 0 || !allows(server.Process.Getenv(settings.SHMUsers.Name), seen):
		fix = append(fix, allowUser(server.Process.Getenv(settings.SHMUsers.Name), seen)+"  # at the server, with any users that it has, and restart it")
	}
	r.problem(serverCheck, Warn, OtherUser, detail, fix...)
}

func allows(list string, uid int) bool {
	allowed, _ := settings.Words(settings.User)(list)
	return slices.Contains(allowed, uid)
}

// allowUser returns the command that adds a user to a value of the variable. It
// keeps the names there as they are, since they may be another container's.
func allowUser(list string, uid int) string {
	users, _ := settings.Words(func(word string) (string, error) { return word, nil })(list)
	if !allows(list, uid) {
		users = append(users, strconv.Itoa(uid))
	}
	for i := range users {
		users[i] = shellWord(users[i])
	}
	return "export " + settings.SHMUsers.Name + "=" + strings.Join(users, ",")
}

func userName(uid int) string {
	if locate.IsUnmapped(uid) {
		return "an unmapped user"
	}
	if u, err := user.LookupId(strconv.Itoa(uid)); err == nil {
		return fmt.Sprintf("user %d %q", uid, u.Username)
	}
	return fmt.Sprintf("user %d", uid)
}

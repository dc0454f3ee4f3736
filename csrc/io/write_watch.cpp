#include "io/write_watch.h"

#include <unistd.h>

#include "core/errors.h"

#ifdef __linux__
#include <sys/inotify.h>
#else
#include <sys/event.h>
#include <sys/time.h>
#endif

namespace colibri::io {

#ifdef __linux__

WriteWatch::WriteWatch() : queue_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {}

int WriteWatch::add(int descriptor) {
  const std::string name = concat("/proc/self/fd/", descriptor);
  return inotify_add_watch(queue_, name.c_str(), IN_MODIFY | IN_ONESHOT);
}

void WriteWatch::take_events() {
  inotify_event event;  // that of a file, unlike that of a folder, has no name after it
  while (read(queue_, &event, sizeof(event)) > 0) {
    lost_events_ |= (event.mask & IN_Q_OVERFLOW) != 0;
    if (event.mask & IN_MODIFY) {
      written_.insert(event.wd);
    }
  }
}

#else

WriteWatch::WriteWatch() : queue_(kqueue()) {}

int WriteWatch::add(int descriptor) {
  struct kevent change;
  EV_SET(&change, descriptor, EVFILT_VNODE, EV_ADD | EV_ONESHOT, NOTE_WRITE, 0, nullptr);
  return kevent(queue_, &change, 1, nullptr, 0, nullptr) == 0 ? descriptor : -1;
}

void WriteWatch::take_events() {
  struct kevent event;
  const timespec at_once{};
  while (kevent(queue_, nullptr, 0, &event, 1, &at_once) > 0) {
    written_.insert(static_cast<int>(event.ident));
  }
}

#endif

WriteWatch::~WriteWatch() {
  if (queue_ >= 0) {
    close(queue_);
  }
}

bool WriteWatch::was_written(int key) {
  const std::lock_guard lock(mutex_);
  take_events();
  return lost_events_ || written_.contains(key);
}

}  // namespace colibri::io

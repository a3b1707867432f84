/* Preloaded, this makes a plain file answer V4L2's ioctls as a 64 x 48 YUYV or MJPEG camera at 30 frames a second, so that
 * FFmpeg's real V4L2 reader runs with no camera. The file holds the picture, which the reader maps.
 *
 * Beside the file PATH: PATH.frozen stops the frames, and PATH.late dates them a second back.
 * PATH.corrupt flags the next frame as the kernel does, PATH.torn cuts it short, and PATH.garbled leaves only
 * its first bytes. Each of those three is removed when its frame has been sent.
 * Removing PATH unplugs the camera. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { WIDTH = 64, HEIGHT = 48, BYTES = WIDTH * HEIGHT * 2, BUFFERS = 4, PERIOD_US = 33333 };
static __thread long due_us;

static int fail(int code) {
  errno = code;
  return -1;
}

static int marked(int fd, const char *suffix, int take) {
  char link[64], path[4096] = {0}, marker[4200];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof path - 1) < 0) return 0;
  snprintf(marker, sizeof marker, "%s%s", path, suffix);
  return (take ? unlink(marker) : access(marker, F_OK)) == 0;
}

static int beside(int fd, const char *suffix) { return marked(fd, suffix, 0); }

static int picture_bytes(int fd) {
  struct stat file;
  return fstat(fd, &file) ? 0 : file.st_size;
}

static int dequeue(int fd, struct v4l2_buffer *buffer) {
  for (;; usleep(1000)) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long now_us = now.tv_sec * 1000000 + now.tv_nsec / 1000;
    if (!beside(fd, "")) return fail(ENODEV);
    if (now_us >= due_us && !beside(fd, ".frozen")) {
      due_us = now_us + PERIOD_US;
      buffer->index = 0;
      buffer->bytesused = marked(fd, ".garbled", 1) ? 20 : picture_bytes(fd) / (1 + marked(fd, ".torn", 1));
      buffer->flags = marked(fd, ".corrupt", 1) ? V4L2_BUF_FLAG_ERROR : 0;
      buffer->timestamp = (struct timeval){now.tv_sec - beside(fd, ".late"), now.tv_nsec / 1000};
      return 0;
    }
    if (fcntl(fd, F_GETFL) & O_NONBLOCK) return fail(EAGAIN);
  }
}

int ioctl(int fd, unsigned long request, void *argument) {
  if (_IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, fd, request, argument);
  switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
      *(struct v4l2_capability *)argument =
          (struct v4l2_capability){.capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING};
      return 0;
    case VIDIOC_S_FMT: /* As a real driver does, it answers with the nearest mode that it has. */
    case VIDIOC_G_FMT:
      ((struct v4l2_format *)argument)->fmt.pix = (struct v4l2_pix_format){
          .width = WIDTH, .height = HEIGHT, .field = V4L2_FIELD_NONE,
          .pixelformat = picture_bytes(fd) == BYTES ? V4L2_PIX_FMT_YUYV : V4L2_PIX_FMT_MJPEG};
      return 0;
    case VIDIOC_G_PARM:
    case VIDIOC_S_PARM:
      ((struct v4l2_streamparm *)argument)->parm.capture =
          (struct v4l2_captureparm){.capability = V4L2_CAP_TIMEPERFRAME, .timeperframe = {1, 30}};
      return 0;
    case VIDIOC_REQBUFS:
      ((struct v4l2_requestbuffers *)argument)->count = BUFFERS;
      return 0;
    case VIDIOC_QUERYBUF:
      ((struct v4l2_buffer *)argument)->length = BYTES;
      ((struct v4l2_buffer *)argument)->m.offset = 0;
      return 0;
    case VIDIOC_DQBUF:
      return dequeue(fd, argument);
    case VIDIOC_G_INPUT:
      *(int *)argument = 0;
      return 0;
    case VIDIOC_ENUMINPUT:
    case VIDIOC_QBUF:
    case VIDIOC_STREAMON:
    case VIDIOC_STREAMOFF:
      return 0;
    default:
      return fail(ENOTTY);
  }
}
